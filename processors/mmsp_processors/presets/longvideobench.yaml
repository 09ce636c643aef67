# The columns, the files' places and the subtitles' rule are those of the benchmark's loader (longvideobench/LongVideoBench
# at fc3c553). The prompt and the breakdown are those of lmms-eval's task longvideobench_val_i (at 75571cfe), whose rows
# have option0 to option4 in place of candidates. The published files were not at hand.
title: LongVideoBench
recognised_by: [video_path, subtitle_path, starting_timestamp_for_subtitles, question, duration_group, question_category]
templates:
  prompt: |
    <video>{{ question }}
    {% for option in (candidates if candidates is defined else [option0, option1, option2, option3, option4] | reject('in', ['N/A', none])) -%}
    {{ loop.index0 | letter }}. {{ option }}
    {% endfor -%}
    Answer with the option's letter from the given choices directly.
  # The test set has no answers.
  response: "{% if correct_choice is defined and correct_choice | int >= 0 %}{{ correct_choice | letter }}{% endif %}"
  videos: "{{ video_path }}"
  subtitles: "{{ subtitle_path }}"
  subtitle_offset: "{{ starting_timestamp_for_subtitles }}"
subtitles: interleaved
media_folders: [videos, subtitles, ../subtitles]
ignored_columns: [id, video_id, question_wo_referring_query, position, topic_category, level, duration, view_count,
  subtitle_path, starting_timestamp_for_subtitles]
eval_metrics: [choice_accuracy]
score_by: [duration_group, question_category]
