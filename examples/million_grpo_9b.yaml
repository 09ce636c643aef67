# GRPO of Qwen3.5-9B on a million tokens of video, with 8 rollouts of up to 1,024 tokens. That is an hour at 256 tokens
# a second, with its timestamps. It is predicted to fit 8 GPUs of 80 GB, and no GPU has confirmed that.
model_name_or_path: Qwen/Qwen3.5-9B
stage: grpo
finetuning_type: full

dataset: my_video_questions
cutoff_len: 1048576
video_fps: 2
video_maxlen: 7200
video_max_pixels: 262144

reward_funcs: choice_accuracy,format
num_generations: 8
max_completion_length: 1024

sequence_parallel_size: 8
save_memory: true
global_batch_size: 8  # rows, so a step has 64 completions
learning_rate: 1e-6
lr_scheduler_type: constant
num_train_epochs: 1
bf16: true

output_dir: saves/million_grpo_9b
log_completions: true
save_steps: 10
save_total_limit: 2
