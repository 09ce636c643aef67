# Qwen3-8B stretched to 128k tokens of text, on 8 GPUs.
model_name_or_path: Qwen/Qwen3-8B
stage: sft
finetuning_type: full
template: qwen3
rope_scaling: yarn

dataset: my_documents
cutoff_len: 131072
packing: true

sequence_parallel_size: 8
global_batch_size: 8
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_128k
save_steps: 50
save_total_limit: 2
