{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "feedline.name" . }}
  labels:
    {{- include "feedline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "feedline.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7410}, {port: 7411}]
      from:
        - podSelector:
            matchLabels:
              {{- include "feedline.selector" . | nindent 14 }}
        {{- range .Values.networkPolicy.trainers }}
        - {{ toJson . }}
        {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: 7412}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
