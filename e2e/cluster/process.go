package cluster

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/apilb/apilb/e2e/programs"
)

// Process is a program that the harness started. It dies with this process, however that ends.
type Process struct {
	Name    string
	Args    []string
	logPath string
	cmd     *exec.Cmd
	exited  chan struct{}
}

// Dir returns a folder that is removed after the test, unless the test failed.
func Dir(t T) string {
	dir, err := os.MkdirTemp("", "apilb-e2e-")
	Must(t, err)
	t.Cleanup(func() {
		if logs, _ := filepath.Glob(filepath.Join(dir, "*.log")); t.Failed() && len(logs) > 0 {
			t.Logf("kept %s", strings.Join(logs, " "))
			return
		}
		_ = os.RemoveAll(dir)
	})
	return dir
}

// File writes a file in a new folder, and returns its path.
func File(t T, name string, content []byte) string {
	path := filepath.Join(Dir(t), name)
	Must(t, os.WriteFile(path, content, 0o600))
	return path
}

// Program returns the path of a program that was required.
func Program(t T, name programs.Name) string {
	t.Helper()
	path := programs.Path(name)
	if path == "" {
		t.Fatalf("%s was not found at the start of the run; see above for the remedy", name)
	}
	return path
}

// Spawn starts a program, and kills it after the test. A data race in it fails the test.
func Spawn(t T, name string, args ...string) *Process {
	p := &Process{Name: name, Args: args, logPath: filepath.Join(Dir(t), name+".log")}
	p.Start(t)
	t.Cleanup(func() {
		p.Kill()
		if strings.Contains(p.Log(), "DATA RACE") {
			t.Errorf("%s has a data race:\n%s", name, p.Log())
		}
	})
	return p
}

// Start starts the program again after it has ended.
func (p *Process) Start(t T) {
	log, err := os.OpenFile(p.logPath, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	Must(t, err)
	defer log.Close()
	cmd, exited := exec.CommandContext(context.Background(), p.Args[0], p.Args[1:]...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Env = append(os.Environ(), "XDG_CACHE_HOME="+filepath.Dir(p.logPath))
	if filepath.Base(p.Args[0]) == string(programs.APIServer) || p.Args[0] == programs.Path(programs.Etcd) {
		// They would each have a machine. Here, one's garbage collection holds up all the others.
		cmd.Env = append(cmd.Env, "GOGC=400")
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	started := make(chan error)
	go func() {
		// The parent-death signal follows the thread that started the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(exited)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait()
		}
	}()
	Must(t, <-started)
	p.cmd, p.exited = cmd, exited
}

// Running reports whether the program has not ended.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// PID returns the process's id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal sends a signal, if the program still runs.
func (p *Process) Signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) }

// Kill is kill -9.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.exited
}

// Stop sends SIGTERM, and returns the exit code.
func (p *Process) Stop(t T) int {
	p.Signal(syscall.SIGTERM)
	return p.Wait(t)
}

// Wait returns the exit code.
func (p *Process) Wait(t T) int {
	t.Helper()
	select {
	case <-p.exited:
	case <-time.After(Patience):
		t.Fatalf("%s did not end", p.Name)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Hang freezes the program, until the returned function is called.
func (p *Process) Hang() (resume func()) {
	p.Signal(syscall.SIGSTOP)
	// Each thread goes on until it is next scheduled.
	for end := time.Now().Add(Patience); p.Running() && !p.frozen() && time.Now().Before(end); {
		time.Sleep(time.Millisecond)
	}
	return func() { p.Signal(syscall.SIGCONT) }
}

func (p *Process) frozen() bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", p.PID()))
	for _, path := range threads {
		if stat, err := os.ReadFile(path); err == nil && !bytes.Contains(stat, []byte(") T ")) {
			return false
		}
	}
	return true
}

// Log returns all that the program has written.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.logPath)
	return string(text)
}

// Await is Eventually, but fails at once if the program ends.
func (p *Process) Await(t T, what string, check func() error) {
	t.Helper()
	Eventually(t, p.Name+" "+what, func() error {
		running := p.Running()
		err := check()
		if log := p.Log(); err != nil && !running {
			t.Fatalf("%s ended:\n%s", p.Name, log[max(len(log)-3000, 0):])
		}
		return err
	})
}

// AwaitLog waits for the program to write some text.
func (p *Process) AwaitLog(t T, text string) {
	t.Helper()
	p.Await(t, "logs "+strconv.Quote(text), func() error { return Expect(strings.Contains(p.Log(), text), "it has not") })
}

// AwaitPort waits for the program to accept connections.
func (p *Process) AwaitPort(t T, hostPort string) {
	t.Helper()
	p.Await(t, "listens", func() error {
		conn, err := (&net.Dialer{Timeout: time.Second}).DialContext(t.Context(), "tcp", hostPort)
		if err == nil {
			conn.Close()
		}
		return err
	})
}

// Memory returns the program's resident memory, in bytes.
func (p *Process) Memory(t T) float64 { return p.statm(t, 1) }

// PrivateMemory is Memory without the pages of files, such as the program's own code, which the kernel can drop.
func (p *Process) PrivateMemory(t T) float64 { return p.statm(t, 1) - p.statm(t, 2) }

func (p *Process) statm(t T, field int) float64 {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", p.PID()))
	Must(t, err)
	pages, err := strconv.ParseFloat(strings.Fields(string(text))[field], 64)
	Must(t, err)
	return pages * float64(os.Getpagesize())
}

// Expect returns an error with the message unless ok.
func Expect(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

var lastPort atomic.Int32

// IP returns a loopback address. The middle of it comes from this process's id, so that two runs do not collide.
func IP(host int) string {
	return fmt.Sprintf("127.%d.%d.%d", 1+os.Getpid()/250%250, os.Getpid()%250, host)
}

// Address returns a "host:port" that this process has not used, with a port below the kernel's own range.
func Address(ip string) string {
	return net.JoinHostPort(ip, strconv.Itoa(20000+int(lastPort.Add(1))))
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	Code           int
}

// Command runs a program to its end. Arguments may start with NAME=VALUE, for its environment.
func Command(t T, args ...string) Result {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 5*Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "env", args...)
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = &stdout, &stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	// A race-enabled program would sleep for a second as it exits.
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0", "KUBECACHEDIR="+Dir(t))
	if err := cmd.Run(); cmd.ProcessState == nil {
		Must(t, err)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// OK returns the output of a command that must have succeeded.
func (r Result) OK(t T) string {
	t.Helper()
	if r.Code != 0 {
		t.Fatalf("exit code %d:\n%s%s", r.Code, r.Stdout, r.Stderr)
	}
	return r.Stdout
}

// APILB runs the apilb command, which remembers nothing from earlier runs.
func APILB(t T, args ...string) Result {
	t.Helper()
	return Command(t, append([]string{"XDG_CACHE_HOME=" + Dir(t), Program(t, programs.APILB)}, args...)...)
}

// CPU returns the processor time that the program has used.
func (p *Process) CPU(t T) time.Duration {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.PID()))
	Must(t, err)
	// User and system time are the 14th and 15th fields, in hundredths of a second.
	fields := strings.Fields(string(text))
	user, _ := strconv.Atoi(fields[13])
	system, _ := strconv.Atoi(fields[14])
	return time.Duration(user+system) * 10 * time.Millisecond
}
