# The prompt and the label are those of the benchmark's choice_bench.py for VideoChat2 (JUNJIE99/MLVU at fd060c1), which
# also begins the model's answer with "Best option:(". This preset was run on the annotations in that repository.
# The numbered folders are those in which VLMEvalKit looks for the videos of the Hub's copy.
title: MLVU
recognised_by: [video, duration, question, candidates, question_type]
templates:
  system: >-
    {% if candidates is defined %}Carefully watch this video and pay attention to every detail. Based on your
    observations, select the best option that accurately addresses the question.{% endif %}
  # The tasks subPlot and summary have no options.
  prompt: |-
    <video>{% if candidates is defined %}Question: {{ question }}
    Options:
    {% for option in candidates %}({{ loop.index0 | letter }}) {{ option }}
    {% endfor %}Only give the best option.{% else %}{{ question }}{% endif %}
  # Of two equal options the last one is right. The benchmark counts a row with no right option as a wrong answer.
  response: |-
    {% if answer is not defined -%}
    {% elif candidates is not defined %}{{ answer -}}
    {% else -%}
      {% set options = candidates | map('string') | list -%}
      {% if answer | string not in options %}{{ raise_exception('its answer, ' ~ answer ~ ', is none of its candidates') }}{% endif -%}
      {{ (options | length - 1 - options[::-1].index(answer | string)) | letter -}}
    {% endif %}
  videos: "{{ video }}"
# Each task's videos have a folder of their own under video/, which lies beside json/.
media_folders:
  - >-
    {% set task = {'plotQA': '1_plotQA', 'findNeedle': '2_needle', 'ego': '3_ego', 'count': '4_count',
    'order': '5_order', 'anomaly_reco': '6_anomaly_reco', 'topic_reasoning': '7_topic_reasoning',
    'subPlot': '8_sub_scene', 'summary': '9_summary'}.get(question_type, question_type) %}
    {{ [task, 'video/' ~ task, '../video/' ~ task, 'MLVU/video/' ~ task] }}
  - video
ignored_columns: [duration, question_id, scoring_points]
eval_metrics: [choice_accuracy]
score_by: [question_type]
