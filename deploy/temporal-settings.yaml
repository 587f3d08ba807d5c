# Lets a worker start the activity that its own workflow has just scheduled, without a poll in between.
system.enableActivityEagerExecution:
  - value: true
history.transferProcessorMaxPollRPS:
  - value: 1000
