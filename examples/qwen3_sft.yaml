# Full SFT of Qwen3-8B on long documents. Eight GPUs share each sample.
model_name_or_path: Qwen/Qwen3-8B
stage: sft
finetuning_type: full
template: qwen3

dataset: my_documents
dataset_dir: data
cutoff_len: 32768

sequence_parallel_size: 8
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_sft
