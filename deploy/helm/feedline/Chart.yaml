apiVersion: v2
name: feedline
description: A streaming data-loading service for model training
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
