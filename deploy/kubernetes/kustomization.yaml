# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dsemiboost
resources: [network.yaml, scheduler.yaml, workers.yaml, cronjob.yaml]
images:
  # Set newName to where you pushed the image.
  - {name: dsemiboost, newName: registry.example.com/dsemiboost, newTag: 0.2.0}
configMapGenerator:
  - {name: job, files: [job.toml]}
