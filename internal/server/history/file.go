package history

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/protobuf/encoding/protojson"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/files/textfile"
	"github.com/apilb/apilb/internal/program/ratelog"
	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
)

const (
	formatVersion = 1
	// maxFile leaves room for a full history whose clients have the longest names.
	maxFile   = 32 << 20
	saveEvery = time.Second
	// touchEvery is how nearly the file's time tells when a replica that crashed last ran. Writing it all as often would wear the disk.
	touchEvery = 5 * time.Second
)

// File keeps a history across a restart. With no path it keeps nothing.
type File struct {
	// Owner tells clusters apart.
	Path, Owner string
}

// Past is what a file tells of the replica's last run.
type Past struct {
	// Ran is when that ended. It is zero if the file does not tell.
	Ran time.Time
	// Stopped means that the history has its end.
	Stopped bool
	Servers []*apilbv1.SavedHealth
}

// Load adds what was saved. It logs what is wrong with the file, which never stops a start.
func (f File) Load(ctx context.Context, h *History) (past Past) {
	if f.Path == "" {
		return past
	}
	saved, err := f.read()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		klog.FromContext(ctx).Error(err, "Ignoring the saved history; it will be replaced", "file", f.Path)
	}
	var last *apilbv1.Change
	for _, c := range saved.GetChanges() {
		h.Add(c)
		if isOfReplica(c) {
			last = c
		}
	}
	past.Servers, past.Stopped = saved.GetServers(), last.GetKind() == apilbv1.ChangeKind_CHANGE_KIND_STOPPED
	if past.Stopped {
		past.Ran = timeOf(last)
	} else if info, err := os.Stat(f.Path); err == nil && len(past.Servers) > 0 {
		past.Ran = info.ModTime()
	}
	return past
}

func (f File) read() (*apilbv1.SavedHistory, error) {
	text, err := textfile.Read(f.Path, maxFile)
	if err != nil {
		return nil, err
	}
	var saved apilbv1.SavedHistory
	switch err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, &saved); {
	case err != nil:
		return nil, fmt.Errorf("the file is torn or is not a history: %w", err)
	case saved.GetVersion() != formatVersion:
		return nil, fmt.Errorf("the file has version %d, and this release reads version %d", saved.GetVersion(), formatVersion)
	case saved.GetOwner() != f.Owner:
		return nil, fmt.Errorf("the file was saved for %q, not for %q", saved.GetOwner(), f.Owner)
	}
	return &saved, nil
}

// Keep saves the history after each change, and when ctx ends.
func (f File) Keep(ctx context.Context, h *History) {
	logError := ratelog.New(ctx, "Cannot save the history, and will keep trying; check that the folder is writable")
	touch := rate.Sometimes{Interval: touchEvery}
	for done, unsaved := f.Path == "", false; !done; {
		done = !pause(ctx, saveEvery)
		h.mu.Lock()
		unsaved, h.unsaved = unsaved || h.unsaved, false
		servers := slices.Concat(slices.Collect(maps.Values(h.health))...)
		h.mu.Unlock()
		if !unsaved {
			touch.Do(func() { _ = os.Chtimes(f.Path, time.Time{}, time.Now()) }) // The next write will tell what is wrong.
			continue
		}
		err := f.write(h.Newest(Limit), servers)
		unsaved = err != nil
		if unsaved {
			logError(err)
		}
	}
}

func (f File) write(changes []*apilbv1.Change, servers []*apilbv1.SavedHealth) error {
	text, err := protojson.Marshal(&apilbv1.SavedHistory{Version: formatVersion, Owner: f.Owner, Changes: changes, Servers: servers})
	if err = errors.Join(err, os.MkdirAll(filepath.Dir(f.Path), 0o700)); err != nil {
		return err
	}
	return textfile.Replace(f.Path, append(text, '\n'))
}
