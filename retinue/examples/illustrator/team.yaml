# Draws to a brief, scores the picture against it, and tries again. It needs a model that sees images.
#
#   IMAGE_URL=https://api.openai.com/v1 IMAGE_KEY=... retinue run examples/illustrator "A red fan on a rock" --model openai:gpt-6.1-terra

team: illustrator
description: Makes a picture that meets a brief.
tool_files: [tools.py]
input_schema: string

agents:
  - name: director
    description: Turns a brief into constraints that can be checked by looking.
    output_schema: {subject: string, style: string, must_show: "list[string]", must_not_show: "list[string]"}
  - name: critic
    description: Scores a picture against its constraints, from 0 to 1, and says what to change.
    vision: true
    output_schema:
      score: {json_schema: {type: number, minimum: 0, maximum: 1}}
      advice: string

flow:
  - agent: director
  - repeat:
      - id: drawing
        tool: image.generate
        input:
          constraints: "{{ director }}"
          advice: "{{ critic.advice if critic else '' }}"
          earlier: "{{ drawing.number if drawing else 0 }}"
      # To score by CLIP, on this machine, write `id: critic, tool: image.clip` in place of `agent: critic`.
      - {agent: critic, input: {constraints: "{{ director }}", picture: "{{ drawing.picture }}"}}
    until: critic.score >= 0.8 or drawing.number >= 3
    max: 3
  # The console shows the picture. At a terminal, `retinue image get` fetches it by the `stored` in the summary.
  - approval: "Picture {{ drawing.number }} scores only {{ critic.score }}. Take it?"
    when: critic.score < 0.8
output: {picture: "{{ drawing.picture }}", score: "{{ critic.score }}"}
