prompt: A deployment has failed its health check. Which command does this project use for that?
workspace: sample
expect:
  - contains: capkit run failed-deployment
