apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 14400
  failedJobsHistoryLimit: 7
  jobTemplate:
    spec:
      activeDeadlineSeconds: 72000 # A stuck run must not hold up the next night's.
      backoffLimit: 6 # Each retry resumes.
      podFailurePolicy:
        rules:
          # Pre-emption does not count as a failure.
          - action: Ignore
            onPodConditions:
              - {type: DisruptionTarget, status: "True"}
          # Bad input and "not promoted" would come out the same again.
          - action: FailJob
            onExitCodes: {containerName: job, operator: In, values: [2, 3]}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            seccompProfile: {type: RuntimeDefault}
          volumes:
            - {name: scratch, emptyDir: {}}
            - {name: job, configMap: {name: job}}
          containers:
            - name: job
              image: dsemiboost:0.2.0
              command: [dsemiboost, run, /job/job.toml]
              terminationMessagePolicy: FallbackToLogsOnError
              envFrom:
                - secretRef: {name: storage, optional: true}
              resources:
                requests: {cpu: 500m, memory: 2Gi}
                limits: {memory: 2Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: scratch, mountPath: /tmp}
                - {name: job, mountPath: /job, readOnly: true}
