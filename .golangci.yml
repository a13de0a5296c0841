version: "2"
linters:
  enable: [errorlint, nolintlint, revive, unconvert, wastedassign]
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      - text: ClusterSlots is deprecated # Redis 6.2 has nothing else
        linters: [staticcheck]
formatters:
  enable: [gofmt]
