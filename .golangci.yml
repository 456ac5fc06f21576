version: "2"
run:
  timeout: 20m
linters:
  default: standard
  enable: [bodyclose, depguard, durationcheck, errorlint, exhaustive, forbidigo, gocritic, gosec, importas, misspell, modernize, nilerr, noctx,
    nolintlint, nosprintfhostport, promlinter, protogetter, revive, unconvert, unparam, usetesting]
  settings:
    depguard:
      rules:
        # What embedders and the node proxy link: the libraries, the client's side and what it shares.
        client:
          files: ["**/clientlb/**", "**/etcdlb/**", "**/pkg/**", "**/internal/{client,cmdline,detector,endpoint,etcd,files,kube,nodeproxy,program,xds}/**", "!$test"]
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
        # The rules have no lock, goroutine or I/O. net/http is for its names, and forbidigo keeps the clock out.
        pure:
          files: ["**/internal/{detector,client/apirequest,client/budget,client/retry,client/session,client/watch}/*.go", "!$test"]
          list-mode: strict
          allow: [cmp, fmt, hash/maphash, maps, math, net/http$, net/url, regexp, slices, strconv, strings, time, k8s.io/apimachinery/pkg/api/equality,
            k8s.io/apimachinery/pkg/apis/meta/v1, github.com/apilb/apilb/pkg/balancer, github.com/apilb/apilb/internal/detector,
            github.com/apilb/apilb/internal/client/apirequest, github.com/apilb/apilb/internal/client/budget, github.com/apilb/apilb/internal/client/retry,
            github.com/apilb/apilb/internal/client/session, github.com/apilb/apilb/internal/client/wire]
        # Among themselves, they import one way: watch, retry, session, apirequest. The compiler refuses a cycle, and the pool knows none of them.
        pool:
          files: ["**/internal/client/pool/*.go", "**/internal/detector/*.go", "!$test"]
          deny:
          - {pkg: github.com/apilb/apilb/internal/client/, desc: the pool holds only what is true for every caller}
    forbidigo:
      analyze-types: true
      forbid:
      - {pattern: '^time\.(Now|Since|Until|Sleep|After|AfterFunc|Tick|NewTimer|NewTicker)$', msg: the rules are given the time}
      - {pattern: '^(http\.(Get|Post|Head|Client|Transport|Default.*)|fmt\.(Print|Fprint|Scan).*)$', msg: the rules do no I/O}
    gocritic: {enabled-checks: [initClause]}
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
    - {path-except: '^internal/(detector|client/(apirequest|budget|retry|session|watch))/', linters: [forbidigo]}
    - {path: '_test\.go$', linters: [forbidigo]}
    # Some responses are passed on in a struct, which the linter does not follow.
    - {path: ^internal/client/transport/, linters: [bodyclose]}
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofumpt, goimports]
  settings:
    goimports: {local-prefixes: [github.com/apilb/apilb]}
