// Three-way merges of what two tabs changed concurrently. `base` is the version that `local` was edited from.

/** On a conflict, keeps both texts. */
export function mergeText(base, local, remote) {
  if (remote === base) return local;
  if (local === base || remote.includes(local)) return remote;
  return local.includes(remote) ? local : `${remote}\n\n${local}`;
}

function mergeSettings(base, local, remote) {
  const merged = { ...remote };
  for (const name of Object.keys({ ...base, ...local })) {
    if (local[name] !== base[name]) merged[name] = local[name];
  }
  merged.system = mergeText(base.system ?? "", local.system ?? "", remote.system ?? "") || undefined;
  return Object.fromEntries(Object.entries(merged).filter(([, value]) => value !== undefined));
}

/** Returns the draft and settings of `changes`, merged with `stored`, if `stored` differs from `base` in them. */
export function resolveConflicts(base, changes, stored) {
  const resolved = {};
  for (const [name, merge] of Object.entries({ draft: mergeText, settings: mergeSettings })) {
    if (name in changes && JSON.stringify(base[name]) !== JSON.stringify(stored[name])) {
      resolved[name] = merge(base[name], changes[name], stored[name]);
    }
  }
  return resolved;
}
