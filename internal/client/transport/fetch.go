package transport

import (
	"bufio"
	"context"
	"net/http"
	"net/url"

	"github.com/apilb/apilb/internal/client/apirequest"
	"github.com/apilb/apilb/internal/client/session"
	"github.com/apilb/apilb/internal/detector"
)

// fetchBookmark goes to the watch's own server, and not by a pick, which would never give one that has been withdrawn.
func (w *watchBody) fetchBookmark(p *path, query url.Values) frame {
	release := w.balancer.opening.acquire(w.ctx, nil, detector.Quiet)
	if w.Listable() {
		_, _ = w.revision(w.ctx, p) // If it fails, the bookmark is only older.
	}
	return w.firstFrame(p, query, release)
}

// compare returns the first event of a second watch on another server.
func (w *watchBody) compare(own *attempt, other *path, query url.Values) frame {
	first := w.firstFrame(other, query, w.balancer.opening.acquire(w.ctx, nil, detector.Quiet))
	// A leg that is merely cut off or delayed is the detector's to judge.
	if first.Type != "BOOKMARK" && first.Version != "" && !own.path.ask(w.ctx, own.Pinger(), detector.Live).Answered() {
		return frame{}
	}
	return first
}

// firstFrame opens a short watch, and returns the zero value if that brings nothing. It is for the balancer's own sake, and so is no use of the server.
func (w *watchBody) firstFrame(p *path, query url.Values, opened func()) frame {
	ctx, cancel := context.WithTimeout(w.ctx, lookupTimeout+session.ComparisonTime)
	defer cancel()
	resp, err := w.newAttempt(ctx, p, nil).roundTrip(query)
	opened()
	if err != nil {
		return frame{}
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK || apirequest.FormatOf(resp.Header) != w.format {
		return frame{}
	}
	return nextFrame(w.format, w.format.Frames(bufio.NewReader(resp.Body)))
}
