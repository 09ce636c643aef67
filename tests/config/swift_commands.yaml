# The flags of example commands of ms-swift 4.6, with their environment variables.
video: >-
  NPROC_PER_NODE=2 VIDEO_MAX_PIXELS=50176 FPS_MAX_FRAMES=12 swift sft --model Qwen/Qwen2.5-VL-7B-Instruct --dataset
  swift/VideoChatGPT:all --load_from_cache_file true --split_dataset_ratio 0.01 --tuner_type lora --torch_dtype bfloat16
  --num_train_epochs 1 --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 1e-4 --lora_rank 8
  --lora_alpha 32 --target_modules all-linear --freeze_vit true --freeze_aligner true --gradient_accumulation_steps 8
  --eval_steps 50 --save_steps 50 --save_total_limit 2 --logging_steps 5 --max_length 2048 --output_dir output
  --warmup_ratio 0.05 --dataloader_num_workers 4 --deepspeed zero2
video_full: >-
  NPROC_PER_NODE=4 VIDEO_MAX_PIXELS=50176 FPS_MAX_FRAMES=12 swift sft --model Qwen/Qwen2.5-VL-7B-Instruct --dataset
  swift/VideoChatGPT:all --load_from_cache_file true --split_dataset_ratio 0.01 --tuner_type full --torch_dtype bfloat16
  --num_train_epochs 1 --per_device_train_batch_size 4 --per_device_eval_batch_size 4 --learning_rate 1e-5 --freeze_vit
  false --freeze_aligner false --gradient_accumulation_steps 1 --gradient_checkpointing true
  --vit_gradient_checkpointing true --eval_steps 100 --save_steps 100 --save_total_limit 2 --logging_steps 5
  --max_length 2048 --output_dir output --warmup_ratio 0.05 --dataloader_num_workers 4 --deepspeed zero3
  --use_liger_kernel true --attn_impl flash_attn --padding_free true --save_only_model true
qwen3_vl_mixed: >-
  IMAGE_MAX_TOKEN_NUM=1024 VIDEO_MAX_TOKEN_NUM=128 FPS_MAX_FRAMES=16 NPROC_PER_NODE=2 swift sft --model
  Qwen/Qwen3-VL-4B-Instruct --dataset 'AI-ModelScope/alpaca-gpt4-data-zh#10000'
  'AI-ModelScope/LaTeX_OCR:human_handwrite#5000' 'swift/VideoChatGPT:Generic#2000' --load_from_cache_file true
  --split_dataset_ratio 0.01 --tuner_type lora --torch_dtype bfloat16 --num_train_epochs 1 --per_device_train_batch_size
  1 --per_device_eval_batch_size 1 --attn_impl flash_attn --padding_free true --learning_rate 1e-4 --lora_rank 8
  --lora_alpha 32 --target_modules all-linear --freeze_vit true --freeze_aligner true --packing true
  --gradient_checkpointing true --vit_gradient_checkpointing false --gradient_accumulation_steps 2 --eval_steps 100
  --save_steps 100 --save_total_limit 2 --logging_steps 5 --max_length 4096 --output_dir output --warmup_ratio 0.05
  --deepspeed zero2 --dataset_num_proc 4 --dataloader_num_workers 4
parallel: >-
  NPROC_PER_NODE=8 CELOSS_PARALLEL_SIZE=2048 swift sft --model Qwen/Qwen2.5-3B-Instruct --dataset
  'AI-ModelScope/LongAlpaca-12k' --load_from_cache_file true --tuner_type lora --torch_dtype bfloat16
  --per_device_train_batch_size 4 --target_modules all-linear --gradient_accumulation_steps 8 --save_total_limit 2
  --save_only_model true --save_steps 50 --max_length 65536 --warmup_ratio 0.05 --attn_impl flash_attn
  --sequence_parallel_size 8 --logging_steps 1 --use_logits_to_keep false --padding_free true
parallel_512k: >-
  NPROC_PER_NODE=8 CELOSS_PARALLEL_SIZE=2048 swift sft --model Qwen/QwQ-32B --tuner_type lora --dataset
  'AI-ModelScope/LongAlpaca-12k' --load_from_cache_file true --split_dataset_ratio 0.01 --torch_dtype bfloat16
  --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 1e-5 --gradient_accumulation_steps 2
  --packing true --rope_scaling yarn --max_length 512000 --max_model_len 512000 --eval_steps 200 --save_steps 200
  --logging_steps 5 --warmup_ratio 0.05 --dataloader_num_workers 8 --dataset_num_proc 8 --save_total_limit 2
  --use_liger_kernel true --save_only_model true --deepspeed zero3_offload --attn_impl flash_attn
  --sequence_parallel_size 8
parallel_dpo: >-
  NPROC_PER_NODE=4 swift rlhf --rlhf_type dpo --model Qwen/Qwen2.5-VL-3B-Instruct --tuner_type full --dataset
  swift/RLAIF-V-Dataset --load_from_cache_file true --split_dataset_ratio 0.01 --torch_dtype bfloat16
  --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 1e-5 --gradient_accumulation_steps 8
  --eval_steps 200 --save_steps 200 --logging_steps 5 --warmup_ratio 0.05 --dataloader_num_workers 8 --dataset_num_proc
  8 --save_total_limit 2 --save_only_model true --output_dir output/Qwen2.5-VL-3B-Instruct --deepspeed zero3 --attn_impl
  flash_attn --use_liger_kernel true --rpo_alpha 0.1 --sequence_parallel_size 4
parallel_qwen3_5: >-
  NPROC_PER_NODE=8 CELOSS_PARALLEL_SIZE=2048 swift sft --model Qwen/Qwen3.5-4B --dataset 'AI-ModelScope/LongAlpaca-12k'
  --load_from_cache_file true --tuner_type lora --torch_dtype bfloat16 --per_device_train_batch_size 2 --target_modules
  all-linear --gradient_accumulation_steps 8 --save_total_limit 2 --save_only_model true --save_steps 50 --max_length
  65535 --warmup_ratio 0.05 --attn_impl flash_attn --logging_steps 1 --use_logits_to_keep false --sequence_parallel_size
  4 --padding_free true
dpo: >-
  NPROC_PER_NODE=2 MAX_PIXELS=1003520 swift rlhf --rlhf_type dpo --model Qwen/Qwen2.5-VL-7B-Instruct --dataset
  'swift/RLAIF-V-Dataset#20000' --load_from_cache_file true --split_dataset_ratio 0.01 --tuner_type lora --torch_dtype
  bfloat16 --num_train_epochs 1 --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 1e-4
  --lora_rank 8 --lora_alpha 32 --target_modules all-linear --freeze_vit true --freeze_aligner true
  --gradient_accumulation_steps 8 --eval_steps 100 --save_steps 100 --save_total_limit 2 --deepspeed zero2
  --logging_steps 5 --max_length 4096 --output_dir output --warmup_ratio 0.05 --dataloader_num_workers 4 --rpo_alpha 0.1
  --dataset_num_proc 4
kto: >-
  NPROC_PER_NODE=2 MAX_PIXELS=1003520 swift rlhf --rlhf_type kto --model Qwen/Qwen2.5-VL-7B-Instruct --dataset
  'AI-ModelScope/ultrafeedback-binarized-preferences-cleaned-kto#10000' --load_from_cache_file true
  --split_dataset_ratio 0.01 --tuner_type lora --torch_dtype bfloat16 --num_train_epochs 1 --per_device_train_batch_size
  1 --per_device_eval_batch_size 1 --learning_rate 1e-4 --lora_rank 8 --lora_alpha 32 --target_modules all-linear
  --freeze_vit true --freeze_aligner true --gradient_accumulation_steps 8 --eval_steps 100 --save_steps 100
  --save_total_limit 2 --deepspeed zero2 --logging_steps 5 --max_length 4096 --output_dir output --warmup_ratio 0.05
  --dataloader_num_workers 4 --dataset_num_proc 4
rm: >-
  NPROC_PER_NODE=2 swift rlhf --rlhf_type rm --model Qwen/Qwen2.5-7B-Instruct --tuner_type lora --dataset
  hjh0119/shareAI-Llama3-DPO-zh-en-emoji --load_from_cache_file true --split_dataset_ratio 0.01 --torch_dtype bfloat16
  --num_train_epochs 1 --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 1e-4 --lora_rank 8
  --lora_alpha 32 --target_modules all-linear --gradient_accumulation_steps 8 --eval_steps 100 --save_steps 100
  --save_total_limit 2 --logging_steps 5 --max_length 2048 --output_dir output --warmup_ratio 0.05
  --dataloader_num_workers 4 --deepspeed zero2 --dataset_num_proc 4
simpo: >-
  NPROC_PER_NODE=2 swift rlhf --rlhf_type simpo --model Qwen/Qwen2.5-3B-Instruct --tuner_type full --dataset
  hjh0119/shareAI-Llama3-DPO-zh-en-emoji --load_from_cache_file true --split_dataset_ratio 0.01 --torch_dtype bfloat16
  --num_train_epochs 1 --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 1e-5
  --gradient_accumulation_steps 8 --eval_steps 100 --save_steps 100 --save_total_limit 2 --logging_steps 5 --max_length
  2048 --output_dir output --warmup_ratio 0.05 --dataloader_num_workers 4 --deepspeed zero2 --dataset_num_proc 4
qlora: >-
  swift sft --model Qwen/Qwen2.5-7B-Instruct --tuner_type lora --dataset 'AI-ModelScope/alpaca-gpt4-data-zh#500'
  'AI-ModelScope/alpaca-gpt4-data-en#500' 'swift/self-cognition#500' --torch_dtype bfloat16 --bnb_4bit_compute_dtype
  bfloat16 --bnb_4bit_quant_type nf4 --bnb_4bit_use_double_quant true --quant_method bnb --quant_bits 4
  --num_train_epochs 1 --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --learning_rate 1e-4 --lora_rank 8
  --lora_alpha 32 --target_modules all-linear --gradient_accumulation_steps 16 --eval_steps 50 --save_steps 50
  --save_total_limit 2 --logging_steps 5 --max_length 2048 --output_dir output --system 'You are a helpful assistant.'
  --warmup_ratio 0.05 --dataloader_num_workers 4 --model_author swift --model_name swift-robot
