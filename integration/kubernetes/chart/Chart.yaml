apiVersion: v2
name: reprise
description: Makes a labelled pod continue after an eviction
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
