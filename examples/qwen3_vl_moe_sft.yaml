# LoRA SFT of Qwen3-VL-30B-A3B on long videos. Eight GPUs share each sample, and each holds an eighth of the experts.
model_name_or_path: Qwen/Qwen3-VL-30B-A3B-Instruct
stage: sft
finetuning_type: lora
lora_rank: 8
lora_target: all  # Attention and the experts. Add ",gate" to train the routers too.
template: qwen3_vl_nothink
moe_aux_loss_coef: 0.001

dataset: my_videos
dataset_dir: data
cutoff_len: 262144
video_fps: 2
video_maxlen: 2048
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

output_dir: saves/qwen3_vl_moe_sft
