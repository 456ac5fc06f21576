package policy

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/apilb/apilb/internal/kube"
	"github.com/apilb/apilb/internal/program/ratelog"
)

// FromConfigMap reads the policy in a ConfigMap. One with no data asks for nothing.
func FromConfigMap(cm *corev1.ConfigMap) (Policy, error) {
	p, err := parseData(cm)
	if err == nil {
		p.Records, _ = recordsIn(cm) // A drain must take effect even if its record cannot be read.
	}
	return p, err
}

func parseData(cm *corev1.ConfigMap) (Policy, error) {
	text, found := cm.Data[Key]
	if !found && len(cm.Data)+len(cm.BinaryData) == 0 {
		return Policy{}, nil
	}
	if binary, is := cm.BinaryData[Key]; is {
		// kubectl puts a file there if it is not UTF-8.
		text, found = string(binary), true
	}
	if !found {
		return Policy{}, fmt.Errorf("ConfigMap %s/%s has the keys %q, but the policy belongs in %q",
			cm.Namespace, cm.Name, slices.Sorted(maps.Keys(cm.Data)), Key)
	}
	p, err := Parse(text)
	if err != nil {
		return Policy{}, fmt.Errorf("ConfigMap %s/%s, %s: %w", cm.Namespace, cm.Name, Key, err)
	}
	return p, nil
}

// Watch calls onChange with each policy, or with why there is none to be had,
// until ctx ends. An invalid policy also gets an Event on its ConfigMap.
func Watch(ctx context.Context, client kubernetes.Interface, namespace string, onChange func(Policy, error)) {
	logError := ratelog.New(ctx, "Cannot read the policy in ConfigMap "+namespace+"/"+Name)
	kube.Follow(ctx, client.CoreV1().ConfigMaps(namespace), kube.Follower[*corev1.ConfigMap]{
		Fields: "metadata.name=" + Name,
		OnError: func(err error) {
			logError(err)
			onChange(Policy{}, fmt.Errorf("cannot read the policy: %w", err))
		},
		OnChange: func(all []*corev1.ConfigMap) {
			if len(all) == 0 {
				onChange(Policy{}, nil)
				return
			}
			p, err := FromConfigMap(all[0])
			onChange(p, err)
			if err != nil {
				klog.FromContext(ctx).Error(err, "The policy is invalid; the last good one stays in force")
				warn(ctx, client, all[0], err)
			}
		},
	})
}

// warn names the Event after the ConfigMap's version, so that all replicas together make one.
func warn(ctx context.Context, client kubernetes.Interface, cm *corev1.ConfigMap, cause error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	sum, now := sha256.Sum256([]byte(string(cm.UID)+cm.ResourceVersion)), metav1.Now()
	_, err := client.CoreV1().Events(cm.Namespace).Create(ctx, &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("%s.%x", cm.Name, sum[:8])},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: "v1", Kind: "ConfigMap", Namespace: cm.Namespace, Name: cm.Name, UID: cm.UID, ResourceVersion: cm.ResourceVersion,
		},
		Type: corev1.EventTypeWarning, Reason: "InvalidPolicy", Message: cause.Error(),
		Source: corev1.EventSource{Component: "xds-server"}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) {
		klog.FromContext(ctx).Error(err, "Cannot record an Event for the invalid policy")
	}
}
