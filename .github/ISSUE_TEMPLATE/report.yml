name: A bug, or results from a real NIC
description: Passing results are as welcome as failures. For a security problem, see SECURITY.md.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: What you ran, what you expected, and what you got. Leave it empty if you only have results.
  - type: textarea
    id: report
    attributes:
      label: The report
      description: >-
        Run `ringbell selftest --report report.md` and paste the file, which has no host name, network
        address or GUID. Add `-d DEVICE` to choose a NIC, and `--use_cuda 0` if you have a GPU. With
        no NIC, put `ringbell sim --` before it.
    validations:
      required: true
