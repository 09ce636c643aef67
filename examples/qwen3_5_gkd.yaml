# Qwen3.5-4B learns to answer like Qwen3.5-27B, from a quarter of the frames. Two GPUs share each sample.
model_name_or_path: Qwen/Qwen3.5-4B
stage: gkd
finetuning_type: lora

teacher_model: Qwen/Qwen3.5-27B
teacher_video_fps: 2
teacher_video_maxlen: 2048

dataset: my_video_questions
dataset_dir: data
cutoff_len: 32768
video_fps: 0.5
video_maxlen: 512
group_by_media: true

lmbda: 1  # The student trains on its own completions, so the rows need no answers.
beta: 0.5
num_generations: 4
max_completion_length: 512

sequence_parallel_size: 2
global_batch_size: 16
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/qwen3_5_gkd
