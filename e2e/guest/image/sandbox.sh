# readable_by in containers.sh has systemd run this in a service's own sandbox, with busybox's shell. It lists the FILES
# that the service reaches, directly or through one of the ROOTS of other processes. It prints none of their content.
. /lib/sandbox.env
exec >"$STATE_DIRECTORY/readable"
for root in "" $ROOTS; do
	for file in $FILES; do
		if [ -S "$root$file" ] || /lib/busybox head -c 1 "$root$file" >/dev/null 2>&1; then echo "$root$file"; fi
	done
done
