# Qwen2.5-VL-72B as a pipeline with one node of 8 GPUs for each stage, so that no weight crosses between nodes:
# sbatch examples/slurm.sh examples/pipeline_72b_4_nodes.yaml
model_name_or_path: Qwen/Qwen2.5-VL-72B-Instruct
stage: sft
finetuning_type: full
template: qwen2_vl

dataset: my_videos
cutoff_len: 32768
video_maxlen: 512

pipeline_parallel_size: 4
tensor_parallel_size: 2
sequence_parallel_size: 4
global_batch_size: 64
learning_rate: 5e-6
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/pipeline_72b_4_nodes
save_steps: 50
save_total_limit: 2
