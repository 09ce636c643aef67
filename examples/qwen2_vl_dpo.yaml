# LoRA DPO of Qwen2-VL-7B on long videos. Eight GPUs share each sample.
model_name_or_path: Qwen/Qwen2-VL-7B-Instruct
stage: dpo
finetuning_type: lora
pref_loss: sigmoid
pref_beta: 0.1
template: qwen2_vl

dataset: my_video_pairs
dataset_dir: data
cutoff_len: 32768
video_fps: 2
video_maxlen: 512
group_by_media: true

sequence_parallel_size: 8
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 5e-6
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/qwen2_vl_dpo
