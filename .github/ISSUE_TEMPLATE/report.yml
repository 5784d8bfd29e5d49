name: How it ran on your card
description: It worked, gained nothing, or went wrong. Successes help as much as faults.
title: "[Report] "
body:
  - type: markdown
    attributes:
      value: |
        These reports are how we learn what real models do on real cards.
        Open the Attention Pilot panel in ComfyUI's sidebar, press **Compare**, and then **Copy table**.
        If Compare cannot run, press **Copy report** instead.
  - type: dropdown
    id: outcome
    attributes:
      label: How did it go?
      options:
        - Faster, and the result is good
        - Faster, but the result is worse
        - No faster, or slower
        - An error, a crash or a ruined result
        - It does not install or load
    validations:
      required: true
  - type: input
    id: workflow
    attributes:
      label: Model and workflow
      description: Name the template if it is one of ComfyUI's, and any LoRAs and other attention nodes.
      placeholder: Wan 2.2 14B image-to-video template, with the 4-step LoRA
  - type: textarea
    id: report
    attributes:
      label: The copied table or report
      description: >-
        It names your card, driver, versions, launch flags and model files. It leaves out your user name
        and home folder, but read it before you post. If the pack does not load, paste the console's output.
      render: text
    validations:
      required: true
  - type: textarea
    id: seen
    attributes:
      label: What did you see?
      description: Which qualities would you use? What changed in the picture or the sound? Clips are welcome.
