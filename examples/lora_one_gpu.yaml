# LoRA on one GPU of 80 GB.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
stage: sft
finetuning_type: lora
template: qwen2_vl

dataset: my_videos
cutoff_len: 65536
video_maxlen: 1024

sequence_parallel_size: 1
save_memory: true
global_batch_size: 8
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/lora_one_gpu
save_steps: 50
save_total_limit: 2
