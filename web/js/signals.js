// The signals that views subscribe to.

function createSignal() {
  const listeners = [];
  return {
    subscribe: (listener) => listeners.push(listener),
    emit: () => listeners.forEach((listener) => listener()),
  };
}

/** Emitted after any state change. */
export const stateChanged = createSignal();

/** Emitted when only a streaming response's text or progress changed. Fires per token, so listeners must be cheap. */
export const streamUpdated = createSignal();
