package statuspage

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apilbv1 "github.com/apilb/apilb/proto/apilb/v1"
	"github.com/apilb/apilb/proto/apilb/v1/apilbv1grpc"
)

type service struct {
	apilbv1grpc.UnimplementedStatusServiceServer
	err error
}

func (s service) GetStatus(context.Context, *apilbv1.GetStatusRequest) (*apilbv1.GetStatusResponse, error) {
	return &apilbv1.GetStatusResponse{}, s.err
}

func get(p *Page, path string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	p.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
	return w
}

func TestRoutes(t *testing.T) {
	for _, test := range []struct {
		path string
		err  error
		code int
		body string
	}{
		{"/", nil, http.StatusOK, "page.js"},
		// The script relies on zeros and empty lists being present.
		{"/status.json", nil, http.StatusOK, `"clientCount"`},
		{"/history.json", nil, http.StatusOK, "[]"},
		{"/status.json", errors.New("out of order"), http.StatusInternalServerError, "out of order"},
	} {
		w := get(New(service{err: test.err}), test.path)
		if w.Code != test.code || !strings.Contains(w.Body.String(), test.body) || !strings.Contains(w.Header().Get("Content-Security-Policy"), "default-src 'self'") {
			t.Errorf("%s: got %d %v %s", test.path, w.Code, w.Header(), w.Body)
		}
	}
}

func TestTheHistoryKeepsOnlyTheNewestSamples(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, taken := New(service{}), 0.0
		go p.Record(t.Context(), func() []*apilbv1.ServerStatus {
			taken++
			return []*apilbv1.ServerStatus{{Name: "a", RequestRate: taken}}
		})
		time.Sleep((samples + 9) * sampleEvery)
		synctest.Wait()
		var got []sample
		if err := json.Unmarshal(get(p, "/history.json").Body.Bytes(), &got); err != nil || len(got) != samples {
			t.Fatalf("got %d samples, %v", len(got), err)
		}
		if first, last := got[0], got[samples-1]; first.Rates["a"] != 11 || last.Rates["a"] != samples+10 || last.Time != time.Now().UnixMilli() {
			t.Errorf("got %v to %v", first, last)
		}
	})
}
