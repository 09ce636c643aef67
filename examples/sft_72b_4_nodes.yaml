# Qwen2.5-VL-72B on 4 nodes of 8 GPUs of 80 GB: sbatch examples/slurm.sh examples/sft_72b_4_nodes.yaml
model_name_or_path: Qwen/Qwen2.5-VL-72B-Instruct
stage: sft
finetuning_type: full
template: qwen2_vl

dataset: my_videos
cutoff_len: 128000
video_maxlen: 2048

sequence_parallel_size: 32
sequence_parallel_mode: usp
save_memory: true
fsdp_offload: true
global_batch_size: 16
learning_rate: 5e-6
lr_scheduler_type: cosine
warmup_ratio: 0.05
num_train_epochs: 1
bf16: true

output_dir: saves/sft_72b_4_nodes
save_steps: 50
save_total_limit: 2
