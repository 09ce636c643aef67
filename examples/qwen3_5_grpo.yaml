# LoRA GRPO of Qwen3.5-9B on multiple-choice questions about long videos. Two GPUs share each sample.
model_name_or_path: Qwen/Qwen3.5-9B
stage: grpo
finetuning_type: lora

dataset: my_video_questions
dataset_dir: data
cutoff_len: 131072
video_fps: 2
video_maxlen: 2048
group_by_media: true

reward_funcs: choice_accuracy,format
reward_weights: 1,0.5
num_generations: 8
max_completion_length: 1024

sequence_parallel_size: 2
global_batch_size: 16  # rows, so a step has 128 completions
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_5_grpo
log_completions: true
