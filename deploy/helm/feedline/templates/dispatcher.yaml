{{- $part := dict "root" . "own" .Values.dispatcher -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "feedline.name" . }}
  labels:
    {{- include "feedline.labels" . | nindent 4 }}
spec:
  # Two at once would split the pools and trainers between them. They all reconnect after a restart.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "feedline.selector" . | nindent 6 }}
      app.kubernetes.io/component: dispatcher
  template:
    metadata:
      labels:
        {{- include "feedline.labels" . | nindent 8 }}
        app.kubernetes.io/component: dispatcher
      annotations:
        {{- include "feedline.podAnnotations" . | nindent 8 }}
    spec:
      {{- include "feedline.pod" $part | nindent 6 }}
      containers:
        - name: dispatcher
          image: {{ required "set `image` to one that you built from deploy/Dockerfile" .Values.image | quote }}
          args: [serve, --bind, "tcp://0.0.0.0:7410", --workers, "0"]
          ports:
            - {name: dispatcher, containerPort: 7410}
            - {name: metrics, containerPort: 7412}
          resources: {{ toJson .Values.dispatcher.resources }}
          {{- include "feedline.container" $part | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "feedline.name" . }}
  labels:
    {{- include "feedline.labels" . | nindent 4 }}
spec:
  type: {{ .Values.dispatcher.serviceType }}
  selector:
    {{- include "feedline.selector" . | nindent 4 }}
    app.kubernetes.io/component: dispatcher
  ports:
    - {name: dispatcher, port: 7410, targetPort: dispatcher}
