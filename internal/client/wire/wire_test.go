package wire

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/runtime/serializer/cbor"
	"k8s.io/apimachinery/pkg/runtime/serializer/streaming"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	restwatch "k8s.io/client-go/rest/watch"
)

// The bytes come from Kubernetes' own encoders.
func TestEachFormat(t *testing.T) {
	codecs := serializer.NewCodecFactory(scheme.Scheme, serializer.WithSerializer(cbor.NewSerializerInfo))
	decoy := map[string]string{"resourceVersion": "666", "x": "\"}\n{\\"}
	object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "a", ResourceVersion: "42", Annotations: decoy}, Data: map[string]string{"big": strings.Repeat("x", 10000)}}
	list := &corev1.ConfigMapList{ListMeta: metav1.ListMeta{ResourceVersion: "43"}, Items: []corev1.ConfigMap{*object}}
	for _, mediaType := range []string{"application/json", "application/vnd.kubernetes.protobuf", "application/cbor"} {
		info, _ := runtime.SerializerInfoForMediaType(codecs.SupportedMediaTypes(), mediaType)
		encoder, format := codecs.EncoderForVersion(info.Serializer, corev1.SchemeGroupVersion), For(mediaType+";stream=watch")
		for want, o := range map[string]runtime.Object{"42": object, "43": list} {
			data := []byte(runtime.EncodeOrDie(encoder, o))
			for cut := range 200 {
				if got := format.Version(data[:cut]); got != "" && got != want {
					t.Errorf("%s: the first %d bytes gave version %q", mediaType, cut, got)
				}
			}
			if got := format.Version(data); got != want {
				t.Errorf("%s: got version %q, want %q", mediaType, got, want)
			}
		}

		var metadata metav1.PartialObjectMetadata
		data := []byte(runtime.EncodeOrDie(encoder, object))
		if err := format.Decode(data, &metadata); err != nil || metadata.Name != "a" || format.Decode(data[:200], &metadata) == nil {
			t.Errorf("%s: decoded %+v (%v), or took a part for the whole", mediaType, metadata, err)
		}

		var stream bytes.Buffer
		events := restwatch.NewEncoder(streaming.NewEncoder(info.StreamSerializer.NewFrameWriter(&stream), info.StreamSerializer), encoder)
		for _, e := range []watch.Event{{Type: watch.Added, Object: object}, {Type: watch.Error, Object: &metav1.Status{Code: 410}}, {Type: watch.Deleted, Object: object}} {
			if err := events.Encode(&e); err != nil {
				t.Fatal(err)
			}
		}
		next := format.Frames(bufio.NewReader(bytes.NewReader(stream.Bytes()[:stream.Len()-5])))
		for _, want := range []Event{{Type: "ADDED", Version: "42"}, {Type: "ERROR", Code: 410}} {
			if frame, err := next(); err != nil || format.Event(frame) != want {
				t.Errorf("%s: got %+v, %v; want %+v", mediaType, format.Event(frame), err, want)
			}
		}
		if _, err := next(); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("%s: a torn event gave %v", mediaType, err)
		}
	}
}

func FuzzFormats(f *testing.F) {
	f.Add([]byte(`{"data":{"metadata":{"resourceVersion":"1"}}, "metadata" : {"annotations":{"resourceVersion":"2"},"resourceVersion":"3"}}`))
	f.Add([]byte("k8s\x00\x0a\x03\x12\x01a\x12\x05\x0a\x03\x32\x017"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, format := range []Format{jsonFormat{}, protobufFormat{}, cborFormat{}} {
			format.Version(data)
			format.Event(data)
			if frame, err := format.Frames(bufio.NewReader(bytes.NewReader(data)))(); err == nil && !bytes.Contains(data, frame) {
				t.Errorf("%T made up the frame %q", format, frame)
			}
		}
		// Once encoding/json has made a document canonical, the two must agree.
		var document map[string]any
		if json.Unmarshal(data, &document) != nil {
			return
		}
		metadata, _ := document["metadata"].(map[string]any)
		want, _ := metadata["resourceVersion"].(string)
		canonical, _ := json.Marshal(document)
		quoted, _ := json.Marshal(want)
		if got := (jsonFormat{}).Version(canonical); got != want && !bytes.Contains(quoted, []byte{'\\'}) {
			t.Errorf("got %q, want %q in %s", got, want, canonical)
		}
	})
}
