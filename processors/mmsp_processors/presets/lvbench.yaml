# The layout of video_info.meta.jsonl and the breakdown are those of the benchmark's scorer (THUDM/LVBench at f998d95).
# The prompt is that of lmms-eval's task lvbench (at 75571cfe), whose rows are flat and have a video_path.
# A question lists its own options. The published files were not at hand.
title: LVBench
layout: lvbench
recognised_by: [key, uid, question, answer, question_type]
templates:
  prompt: |-
    <video>{{ question }}
    {% for option in options | default([]) %}({{ loop.index0 | letter }}) {{ option }}
    {% endfor %}Answer the question with the option letter
  response: "{{ answer }}"
  videos: "{{ video_path if video_path is defined else key ~ '.mp4' }}"
# The videos come from YouTube, and must be named after their key.
media_folders: [videos, .., ../videos]
video_extensions: [.mp4, .mkv, .webm]
ignored_columns: [uid, type, time_reference, video_info]
eval_metrics: [choice_accuracy]
score_by: [question_type]
