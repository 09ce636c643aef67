# An hour of video at 64 tokens a second, with QLoRA on two cards of 24 GB. It needs the extra bitsandbytes.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
stage: sft
finetuning_type: lora
quantization_bit: 4
template: qwen2_vl

dataset: my_videos
cutoff_len: 240000
video_fps: 2
video_maxlen: 7200
video_max_pixels: 50176
group_by_media: true

sequence_parallel_size: 2
save_memory: true
cost_profile: rtx4090
global_batch_size: 8
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/hour_qlora_24gb
save_steps: 20
save_total_limit: 2
