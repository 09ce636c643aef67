# LoRA SFT of Qwen4-35B-A3B on hours of video. Eight GPUs share each sample of up to a million tokens.
model_name_or_path: Qwen/Qwen4-35B-A3B
stage: sft
finetuning_type: lora
lora_rank: 8
lora_target: all
enable_thinking: false  # The model's own chat template is used.

dataset: my_videos
dataset_dir: data
cutoff_len: 1048576
video_fps: 2
video_maxlen: 16384
group_by_media: true

sequence_parallel_size: 8
expert_parallel_size: 8
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true
save_memory: true

output_dir: saves/qwen4_moe_sft
