affinity: local
servers:
  10.0.0.1:6443:
    weight: 50
  cp-1:
    drain: true
    weight: 7
version: 1
