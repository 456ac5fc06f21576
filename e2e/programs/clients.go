package programs

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// These are interpreters, each with one Kubernetes client at hand. Give one a source file to run. clients/ pins their versions.
const (
	Fabric8    Name = "fabric8"
	Java       Name = "java"
	JavaScript Name = "javascript"
	Kopf       Name = "kopf"
)

const (
	// nodeVersion is pinned since the JavaScript client needs 22, and Debian 12 has 18.
	nodeVersion      = "22.22.3"
	dependencyPlugin = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1"
)

// client copies a client's pins to a folder of the cache that is named for them, and has fetch fill it.
// fetch returns the command line of the interpreter, as shell text.
func client(cache string, name Name, fetch func(dir string) (string, error)) (string, error) {
	pins, hash := os.DirFS(filepath.Join(Root(), "e2e", "programs", "clients", string(name))), sha256.New()
	files, _ := fs.Glob(pins, "*")
	for _, file := range files {
		text, err := fs.ReadFile(pins, file)
		if err != nil {
			return "", err
		}
		hash.Write(text)
	}
	dir := filepath.Join(cache, fmt.Sprintf("%s-%.4x", name, hash.Sum(nil)))
	script := filepath.Join(dir, "run")
	return script, install(dir, "the client "+string(name), func() error {
		if err := os.CopyFS(dir, pins); err != nil {
			return err
		}
		line, err := fetch(dir)
		if err != nil {
			return err
		}
		return os.WriteFile(script, fmt.Appendf(nil, "#!/bin/sh\nexec %s \"$@\"\n", line), 0o750)
	})
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

func fromMaven(dir string) (string, error) {
	if err := run(dir, "mvn", "-B", "-q", dependencyPlugin+":copy-dependencies", "-DoutputDirectory=lib"); err != nil {
		return "", fmt.Errorf("%w\ninstall Maven and a JDK of 17 or later (on Debian: apt-get install maven default-jdk-headless)", err)
	}
	// Several of these start at once on a small machine, so they compile and collect as little as they can.
	return "java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -cp " + quote(filepath.Join(dir, "lib", "*")), nil
}

func fromPyPI(dir string) (string, error) {
	if err := run(dir, "python3", "-m", "venv", "venv"); err != nil {
		return "", fmt.Errorf("%w\ninstall python3 with its venv module", err)
	}
	python := filepath.Join(dir, "venv", "bin", "python")
	return quote(python) + " -B", run(dir, python, "-m", "pip", "install", "-q", "-r", "requirements.txt")
}

func javaScript(cache string) (string, error) {
	node := filepath.Join(cache, "node-"+nodeVersion)
	if err := conda(node, "Node.js "+nodeVersion, "nodejs="+nodeVersion); err != nil {
		return "", err
	}
	return client(cache, JavaScript, func(dir string) (string, error) {
		bin := filepath.Join(node, "bin")
		err := run(dir, "env", "PATH="+bin+string(filepath.ListSeparator)+os.Getenv("PATH"), "npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund")
		return "env NODE_PATH=" + quote(filepath.Join(dir, "node_modules")) + " " + quote(filepath.Join(bin, "node")), err
	})
}
