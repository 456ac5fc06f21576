version: "2"
run:
  timeout: 20m
linters:
  default: standard
  enable: [bodyclose, depguard, durationcheck, errorlint, exhaustive, gocritic, gosec, importas, misspell, modernize, nilerr, noctx,
    nolintlint, nosprintfhostport, promlinter, protogetter, revive, unconvert, unparam, usetesting]
  settings:
    depguard:
      rules:
        # What embedders and the node proxy link: the libraries, the client's side and what it shares.
        client:
          files: ["**/clientlb/**", "**/etcdlb/**", "**/pkg/**", "**/internal/{client,detector,endpoint,etcd,files,kube,nodeproxy,program,xds}/**", "!$test"]
          deny:
          - {pkg: github.com/apilb/apilb/internal/server, desc: the client's side never imports the server's}
          - {pkg: github.com/apilb/apilb/internal/reach, desc: it imports the server's side}
          - {pkg: github.com/apilb/apilb/internal/cli$, desc: nothing imports the command}
          - {pkg: github.com/apilb/apilb/internal/cli/, desc: nothing imports the command}
        below-the-command:
          files: ["**/internal/**", "**/cmd/xds-server/**", "!**/internal/cli/**", "!**/e2e/**", "!$test"]
          deny:
          - {pkg: github.com/apilb/apilb/clientlb, desc: the public library is built on internal/client; use that}
          - {pkg: github.com/apilb/apilb/internal/cli$, desc: nothing imports the command}
          - {pkg: github.com/apilb/apilb/internal/cli/, desc: nothing imports the command}
        light:
          files: ["**/clientlb/**", "**/pkg/balancer/**", "**/internal/{client,detector,nodeproxy}/**", "!$test"]
          deny:
          - {pkg: sigs.k8s.io/controller-runtime, desc: too heavy for embedders}
          - {pkg: go.uber.org/zap, desc: libraries take a logr.Logger}
    errcheck:
      # Nothing can be done about a failure to write to a terminal.
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    # errcheck already says which errors must be handled.
    gosec: {excludes: [G104]}
    exhaustive: {default-signifies-exhaustive: true}
    importas:
      alias:
      - {pkg: k8s.io/api/core/v1, alias: corev1}
      - {pkg: k8s.io/api/discovery/v1, alias: discoveryv1}
      - {pkg: k8s.io/apimachinery/pkg/apis/meta/v1, alias: metav1}
    nolintlint: {require-explanation: true, require-specific: true}
  exclusions:
    generated: strict
    presets: [std-error-handling]
    rules:
    # Tests and the harness run programs, read files and draw seeded numbers of their own choosing.
    - {path: '(_test\.go$|^e2e/)', linters: [gosec, noctx]}
    # Some responses are passed on in a struct, which the linter does not follow.
    - {path: ^internal/client/transport/, linters: [bodyclose]}
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofumpt, goimports]
  settings:
    goimports: {local-prefixes: [github.com/apilb/apilb]}
