# Build these from deploy/Dockerfile, and push them to a registry of your own.
image: ""
gpuImage: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret whose entry `key` holds a key file. Without one, the chart makes a key and keeps it on upgrades.
existingSecret: ""

# For every pod.
logFormat: json
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile:
    type: RuntimeDefault

dispatcher:
  serviceType: ClusterIP
  resources:
    requests: {cpu: "1", memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# One Deployment each. An entry takes what it does not say from poolDefaults; null removes it.
pools:
  cpu: {}
  # gpu: {gpu: true, workers: 4, gpuMemory: 8GiB, runtimeClassName: nvidia}

poolDefaults:
  replicas: 2
  # Also the cores that a pod asks for, unless `resources` says otherwise.
  workers: 8
  # Asks for one nvidia.com/gpu, and runs gpuImage.
  gpu: false
  gpuMemory: 4GiB
  # Set it on a GPU pool, usually to nvidia, unless NVIDIA's container runtime is the nodes' default one.
  runtimeClassName: ""
  # How long a pod that is told to end may go on with the batches it has begun.
  drainSeconds: 25
  # Batches lie in shared memory, which counts against a memory limit.
  resources:
    requests: {memory: 8Gi}
  # Mount the datasets where trainers have them.
  volumes: []
  volumeMounts: []
  env: []
  serviceAccountName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Needs an adapter that serves the dispatcher's metrics as external ones: see docs/cluster.md.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 16
    # Grow while a trainer waits for busy workers for more than this share of its time.
    starvationRatio: 50m
    # Otherwise, keep the workers this busy.
    busyRatio: 750m

# Who may connect, as NetworkPolicy peers. The default is every pod of the release's namespace.
networkPolicy:
  enabled: true
  trainers:
    - podSelector: {}
  scrapers:
    - podSelector: {}
