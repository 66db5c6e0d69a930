{{- range $name, $given := .Values.pools }}
{{- if kindIs "map" $given }}
{{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) (deepCopy $given) }}
{{- $fullName := printf "%s-pool-%s" (include "feedline.name" $) $name }}
{{- $resources := mergeOverwrite (dict "requests" (dict "cpu" (toString $pool.workers))) ($pool.resources | default dict) }}
{{- if $pool.gpu }}
{{- $resources = mergeOverwrite (dict "limits" (dict "nvidia.com/gpu" 1)) $resources }}
{{- $tolerated := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set $pool "tolerations" (append ($pool.tolerations | default list) $tolerated) }}
{{- end }}
{{- $part := dict "root" $ "own" $pool }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $fullName }}
  labels:
    {{- include "feedline.labels" $ | nindent 4 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ $pool.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "feedline.selector" $ | nindent 6 }}
      app.kubernetes.io/component: pool
      feedline/pool: {{ quote $name }}
  template:
    metadata:
      labels:
        {{- include "feedline.labels" $ | nindent 8 }}
        app.kubernetes.io/component: pool
        feedline/pool: {{ quote $name }}
      annotations:
        {{- include "feedline.podAnnotations" $ | nindent 8 }}
    spec:
      {{- include "feedline.pod" $part | nindent 6 }}
      {{- with $pool.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with $pool.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add $pool.drainSeconds 5 }}
      containers:
        - name: pool
          {{- if $pool.gpu }}
          image: {{ required "a GPU pool needs `gpuImage`: the cuda target of deploy/Dockerfile" $.Values.gpuImage | quote }}
          {{- else }}
          image: {{ quote $.Values.image }}
          {{- end }}
          args:
            - worker
            - tcp://{{ include "feedline.name" $ }}:7410
            - --bind=tcp://0.0.0.0:7411
            - --workers={{ $pool.workers }}
            - --drain-timeout={{ $pool.drainSeconds }}
            - --join-timeout=120
            {{- if $pool.gpu }}
            - --device=cuda:0
            - {{ printf "--gpu-memory=%s" $pool.gpuMemory | quote }}
            {{- end }}
          ports:
            - {name: batches, containerPort: 7411}
            - {name: metrics, containerPort: 7412}
          resources: {{ toJson $resources }}
          {{- include "feedline.container" $part | nindent 10 }}
{{- if $pool.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $fullName }}
  labels:
    {{- include "feedline.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $fullName }}}
  minReplicas: {{ $pool.autoscaling.minReplicas }}
  maxReplicas: {{ $pool.autoscaling.maxReplicas }}
  # The larger answer wins. Waiting alone would shrink the pool whenever it is large enough.
  metrics:
    {{- range $metric, $target := dict "feedline_starvation_ratio" $pool.autoscaling.starvationRatio "feedline_busy_ratio" $pool.autoscaling.busyRatio }}
    - type: External
      external:
        metric:
          name: {{ $metric }}
          selector:
            matchLabels:
              app_kubernetes_io_instance: {{ quote $.Release.Name }}
              device: {{ ternary "cuda" "cpu" $pool.gpu }}
        target: {type: Value, value: {{ quote $target }}}
    {{- end }}
  behavior:
    # A trainer that waits half its time needs twice the workers, not ten times.
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Percent, value: 100, periodSeconds: 90}]
    scaleDown:
      stabilizationWindowSeconds: 300
      policies: [{type: Percent, value: 25, periodSeconds: 60}]
{{- end }}
{{- end }}
{{- end }}
