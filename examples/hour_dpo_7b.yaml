# Preference pairs on hour-long videos, on 8 GPUs of 80 GB. A video's positions grow with its time and not with
# its tokens, so an hour needs no rope_scaling.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
stage: dpo
finetuning_type: full
template: qwen2_vl

dataset: my_video_pairs
cutoff_len: 512000
video_fps: 2
video_maxlen: 7200
video_max_pixels: 100352
group_by_media: true

sequence_parallel_size: 8
save_memory: true
global_batch_size: 8
learning_rate: 5e-7
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/hour_dpo_7b
save_steps: 50
save_total_limit: 2
