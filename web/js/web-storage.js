// String storage in sessionStorage and localStorage. If the browser denies access, values are kept in memory only.

function wrapStorage(storageName) {
  const cache = new Map();
  return {
    get(name) {
      try {
        return cache.has(name) ? cache.get(name) : window[storageName].getItem(`tokenweir.${name}`);
      } catch {
        return null;
      }
    },
    /** A `value` of null removes the entry. */
    set(name, value) {
      cache.set(name, value);
      try {
        if (value === null) window[storageName].removeItem(`tokenweir.${name}`);
        else window[storageName].setItem(`tokenweir.${name}`, value);
      } catch {
        // store.js reports unavailable storage to the user.
      }
    },
  };
}

export const tabStorage = wrapStorage("sessionStorage");
export const browserStorage = wrapStorage("localStorage");
