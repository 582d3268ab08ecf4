version: "2"

formatters:
  enable: [gofmt, goimports]

linters:
  default: standard
  enable: [depguard, errorlint, misspell, nolintlint, unconvert]
  exclusions:
    presets: [std-error-handling] # Close, Flush and printing
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true

    # Imports point one way. A rule bars what it denies, except what it allows.
    depguard:
      rules:
        consistency:
          list-mode: lax
          files: ["${base-path}/consistency/**", "!$test"]
          allow:
            - github.com/cacheplugin/cacheplugin/internal/redisx
            - github.com/cacheplugin/cacheplugin/internal/wait
          deny:
            - pkg: github.com/cacheplugin/cacheplugin
              desc: the protocol is the lowest layer
        bloomsync:
          list-mode: lax
          files: ["${base-path}/bloomsync/**", "!$test"]
          allow:
            - github.com/cacheplugin/cacheplugin/consistency
            - github.com/cacheplugin/cacheplugin/internal/redisx
            - github.com/cacheplugin/cacheplugin/internal/wait
          deny:
            - pkg: github.com/cacheplugin/cacheplugin
              desc: filters rest on the protocol alone
        front:
          list-mode: lax
          files: ["${base-path}/callbacks/**", "${base-path}/internal/**", "!$test"]
          deny:
            - pkg: github.com/cacheplugin/cacheplugin$
              desc: the root package wires the layers, which must not know it
            - pkg: github.com/cacheplugin/cacheplugin/repository
              desc: the repository sits above the plugin
        gorm:
          list-mode: lax
          files:
            - "${base-path}/bloomsync/**"
            - "${base-path}/consistency/**"
            - "${base-path}/internal/engine/**"
            - "${base-path}/internal/postgres/**"
            - "${base-path}/internal/redisx/**"
            - "${base-path}/internal/rowset/**"
            - "${base-path}/internal/sqlscan/**"
            - "${base-path}/internal/store/**"
            - "!$test"
          deny:
            - pkg: gorm.io
              desc: knowledge of GORM belongs in callbacks
        pgx:
          list-mode: lax
          files:
            - "!$test"
            - "!${base-path}/bench*/**"
            - "!${base-path}/changefeed/**"
            - "!${base-path}/cmd/**"
            - "!${base-path}/examples/**"
            - "!${base-path}/integration_test/**"
            - "!${base-path}/internal/postgres/**"
            - "!${base-path}/internal/testenv/**"
          deny:
            - pkg: github.com/jackc
              desc: knowledge of PostgreSQL belongs in internal/postgres
        test-servers:
          list-mode: lax
          files:
            - "!$test"
            - "!${base-path}/bench*/**"
            - "!${base-path}/examples/**"
            - "!${base-path}/integration_test/**"
            - "!${base-path}/internal/testenv/**"
          deny:
            - pkg: github.com/cacheplugin/cacheplugin/internal/testenv
              desc: it would be linked into users' programs
            - pkg: github.com/testcontainers
              desc: it would be linked into users' programs
            - pkg: github.com/moby
              desc: it would be linked into users' programs
        opentelemetry:
          list-mode: lax
          files: ["!$test", "!${base-path}/integration_test/**", "!${base-path}/otelcache/**"]
          deny:
            - pkg: go.opentelemetry.io
              desc: only users of otelcache link OpenTelemetry

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
