# LoRA DPO of Qwen3.5-35B-A3B on long videos. Eight GPUs share each pair, and each holds an eighth of the experts.
model_name_or_path: Qwen/Qwen3.5-35B-A3B
stage: dpo
finetuning_type: lora
pref_loss: sigmoid
pref_beta: 0.1
template: qwen3_5
enable_thinking: false  # The answers have no thoughts, so the empty thinking block is part of the prompt.

dataset: my_video_pairs
dataset_dir: data
cutoff_len: 131072
video_fps: 2
video_maxlen: 2048
group_by_media: true

sequence_parallel_size: 8
expert_parallel_size: 8
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 5e-6
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_5_moe_dpo
