# Lengths with a long tail: every step gets groups of its own sizes.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
stage: sft
finetuning_type: full
template: qwen2_vl

dataset: my_videos,my_documents
cutoff_len: 128000
video_maxlen: 2048

sequence_parallel_size: auto
global_batch_size: 128
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/adaptive_groups
save_steps: 50
save_total_limit: 2
