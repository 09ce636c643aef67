# This reads lmms-eval's copy of MLVU, whose questions already list their options, as its task mlvu_dev does
# (EvolvingLMMs-Lab/lmms-eval at 75571cfe). The published files were not at hand.
title: lmms-eval's MLVU
recognised_by: [video_name, question, candidates, answer, task_type]
templates:
  prompt: "<video>{{ question }}\nOnly give the best option.\nBest option: ("
  response: "{{ answer }}"
  videos: "{{ video_name }}"
media_folders: [..]
ignored_columns: [candidates, duration, question_id]
eval_metrics: [choice_accuracy]
score_by: [task_type]
