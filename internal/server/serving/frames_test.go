package serving

import (
	"net"
	"slices"
	"testing"
)

type recorder struct {
	net.Conn
	writes []string
}

func (r *recorder) Write(p []byte) (int, error) {
	r.writes = append(r.writes, string(p))
	return len(p), nil
}

func TestEachFrameIsOneWrite(t *testing.T) {
	const (
		data        = "\x00\x00\x0c\x00\x00\x00\x00\x00\x01"
		emptyData   = "\x00\x00\x00\x00\x01\x00\x00\x00\x01"
		settingsAck = "\x00\x00\x00\x04\x01\x00\x00\x00\x00"
	)
	under := &recorder{}
	conn := &wholeFrames{Conn: under}
	// The first piece of the payload looks like a header.
	for _, piece := range []string{settingsAck, data, data, "abc", emptyData, data + "whole frame."} {
		if n, err := conn.Write([]byte(piece)); n != len(piece) || err != nil {
			t.Errorf("writing %q gave %d, %v", piece, n, err)
		}
	}
	if want := []string{settingsAck, data + data + "abc", emptyData, data + "whole frame."}; !slices.Equal(under.writes, want) {
		t.Errorf("got %q, want %q", under.writes, want)
	}
}
