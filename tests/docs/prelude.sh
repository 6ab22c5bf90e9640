# Read before each shell block of the docs. It shortens load tests, and puts the checks that need
# no daemon in place of Docker and kubectl.
set -euo pipefail
unset MAKEFLAGS ARGS # of a `make test-slow` that runs this

short="--prompt-words=8 --output-tokens=4 --goal-first-token=60000 --goal-per-token=0"
export LOCUST_HOST=$PELTON_ADDRESS LOCUST_RUN_TIME=4s
export LOCUST_MASTER_BIND_PORT=$FREE_PORT LOCUST_MASTER_NODE_PORT=$FREE_PORT

pelton() {
  if [ "$1" = bench ]; then set -- "$@" --scale=0.01 --runs=1 --no-check-bits; fi
  command pelton "$@"
}
make() { command make VENV="$VENV" --old-file="$VENV/loadtest.installed" "$@" ARGS+="$short"; }
locust() { command locust "$@" $short --web-port="$FREE_PORT" --autostart --autoquit=0; }
python() {
  if [[ $* == *loadtest.sweep* ]]; then set -- "$@" $short --rates=5 --stage-time=4 --users=8; fi
  command python "$@"
}

# Debian's packages stand in for the module proxy.
export GO111MODULE=off GOPATH=$GOPATH:/usr/share/gocode
go() { [ "$1" = mod ] || command go "$@"; }

docker() {
  if [ "$1" = build ]; then
    [[ $* =~ -f\ ([^ ]+)\ --target\ ([^ ]+) ]]
    grep -x "FROM runtime AS ${BASH_REMATCH[2]}" "${BASH_REMATCH[1]}"
    return
  fi
  local options=() services=()
  shift
  while [[ $1 == -* ]]; do
    [ "$1" != --profile ] || docker-compose config --profiles | grep -x "$2"
    options+=("$1" "$2")
    shift 2
  done
  for word in "${@:2}"; do [[ $word == -* ]] || services+=("$word"); done
  docker-compose "${options[@]}" config "${services[@]}" >/dev/null
}
kubectl() { [ "$1" != apply ] || kustomize build "$3" >/dev/null; }
