# The two deployments of `pplflow serve`, for a work pool. Copy this file into the folder of your
# config, and set the three values marked below. Then, in that folder:
#
#   prefect work-pool create pplflow --type process
#   prefect deploy --all
#   prefect worker start --pool pplflow
#
# The worker needs pplflow installed, and must see this folder under the same path.

definitions:
  name: &name pretrain # the config's `name`
  parameters: &parameters
    config: "{{ $PWD }}/nightly.yaml" # the config
  schedule: &schedule # here, the config's own `schedule` is not read
    cron: "0 2 * * *"
    timezone: Europe/Berlin
  work_pool: &work_pool
    name: pplflow
    job_variables:
      # Otherwise a run starts in a temporary folder, and a default ./pplflow-store goes with it.
      working_dir: "{{ $PWD }}"
      env:
        DO_NOT_TRACK: "1"
        PYTHONSAFEPATH: "1"

deployments:
  - name: *name
    entrypoint: pplflow.flows.nightly.nightly
    parameters: *parameters
    schedules: [*schedule]
    work_pool: *work_pool
  - name: *name
    entrypoint: pplflow.flows.evaluation.evaluate
    parameters: *parameters
    work_pool: *work_pool
