# The messages and the files' places are those of the authors' sft_video.py (tulerfeng/Video-R1 at 59d65c3), which puts
# no space before "Options:". Their eval_bench.py has no system message, and writes "<think> and </think>".
# Video-R1-260k has no process, so its label is the solution alone. The published files were not at hand.
title: Video-R1
recognised_by: [problem, problem_type, data_type, solution, path]
templates:
  system: You are a helpful assistant
  prompt: |-
    <{{ data_type }}>{{ problem }}{% if problem_type == 'multiple choice' %}Options:
    {% for option in options %}{{ option }}
    {% endfor %}{% endif %}
    Please think about this question as if you were a human pondering deeply. Engage in an internal dialogue using expressions such as 'let me think', 'wait', 'Hmm', 'oh, I see', 'let's break it down', etc, or other natural language thought expressions It's encouraged to include self-reflection or verification in the reasoning process. Provide your detailed reasoning between the <think> </think> tags, and then give your final answer between the <answer> </answer> tags. {{ {
      'multiple choice': 'Please provide only the single option letter (e.g., A, B, C, D, etc.)',
      'numerical': 'Please provide the numerical value (e.g., 42 or 3.14)',
      'regression': 'Please provide the numerical value (e.g., 42 or 3.14)',
      'OCR': 'Please transcribe text from the image/video clearly and provide your text answer',
      'free-form': 'Please provide your text answer',
    }.get(problem_type) or raise_exception('its problem_type, ' ~ problem_type ~ ', is none of those of Video-R1') }} within the <answer> </answer> tags.
  response: "{% if process is defined %}{{ process }}\n{% endif %}{{ solution }}"
  videos: "{{ path if data_type == 'video' }}"
  images: "{{ path if data_type == 'image' }}"
# The paths start from the folder of the JSON files.
media_folders: [.]
ignored_columns: [problem_id, data_source]
eval_metrics: [video_r1, format]
reward_funcs: [video_r1, format]
score_by: [problem_type, data_type]
