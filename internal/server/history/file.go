package history

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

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
)

// File keeps a history across a restart. With no path it keeps nothing.
type File struct {
	// Owner tells clusters apart.
	Path, Owner string
}

// Load adds what was saved. It logs what is wrong with the file, which never stops a start.
func (f File) Load(ctx context.Context, h *History) {
	if f.Path == "" {
		return
	}
	changes, err := f.read()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		klog.FromContext(ctx).Error(err, "Ignoring the saved history; it will be replaced", "file", f.Path)
	}
	for _, c := range changes {
		h.Add(c)
	}
}

func (f File) read() ([]*apilbv1.Change, error) {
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
	return saved.GetChanges(), nil
}

// Keep saves the history after each change, and when ctx ends.
func (f File) Keep(ctx context.Context, h *History) {
	logError := ratelog.New(ctx, "Cannot save the history, and will keep trying; check that the folder is writable")
	for done, unsaved := f.Path == "", false; !done; {
		done = !pause(ctx, saveEvery)
		h.mu.Lock()
		unsaved, h.unsaved = unsaved || h.unsaved, false
		h.mu.Unlock()
		if !unsaved {
			continue
		}
		err := f.write(h.Newest(Limit))
		unsaved = err != nil
		if unsaved {
			logError(err)
		}
	}
}

func (f File) write(changes []*apilbv1.Change) error {
	text, err := protojson.Marshal(&apilbv1.SavedHistory{Version: formatVersion, Owner: f.Owner, Changes: changes})
	if err = errors.Join(err, os.MkdirAll(filepath.Dir(f.Path), 0o700)); err != nil {
		return err
	}
	return textfile.Replace(f.Path, append(text, '\n'))
}
