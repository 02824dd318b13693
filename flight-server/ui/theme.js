// The light and dark switch. The page follows the system until the user picks the other theme,
// and follows it again once they pick the system's own.

const KEY = "flightx-theme";
const root = document.documentElement;

/** @param {string | null} theme `null` follows the system. */
function apply(theme) {
  if (theme) root.dataset.theme = theme;
  else delete root.dataset.theme;
}

function toggle() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  apply(next === system ? null : next);
  try {
    if (next === system) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, next);
  } catch {
    // Storage is blocked: the choice lasts until the page is closed.
  }
}

try {
  apply(localStorage.getItem(KEY));
} catch {
  // Storage is blocked, so there is no earlier choice.
}
document.getElementById("theme")?.addEventListener("click", toggle);

export {};
