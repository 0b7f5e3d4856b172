// Saves the URL's token in localStorage, adds it to each request, and removes it from the address bar.
// A cookie would need no script, but a browser sends a cookie to every port of its host.

const TOKEN_STORAGE_KEY = "shim console token";

export function withToken(href) {
  const url = new URL(href, location);
  if (url.origin === location.origin) url.searchParams.set("token", localStorage.getItem(TOKEN_STORAGE_KEY));
  return url;
}

const pageUrl = new URL(location);
const urlToken = pageUrl.searchParams.get("token");
const access = document.documentElement.dataset.access;
if (access === "given" && urlToken) localStorage.setItem(TOKEN_STORAGE_KEY, urlToken);

const savedToken = localStorage.getItem(TOKEN_STORAGE_KEY);
if (access === "needed" && savedToken && savedToken !== urlToken) reloadWithToken();
else showPage();

// A URL that is typed, reloaded or restored from history has no token. The retry is a GET, so it has no side effects.
function reloadWithToken() {
  // The browser treats the retry as a new navigation, and would reset the scroll position.
  const isReturning = performance.getEntriesByType("navigation")[0].type !== "navigate";
  if (isReturning) sessionStorage.setItem("scroll to", sessionStorage.getItem(getScrollKey()) ?? 0);
  location.replace(withToken(pageUrl));
}

function showPage() {
  delete document.documentElement.dataset.access; // The style sheet hides the 401 message while a retry is possible.
  pageUrl.searchParams.delete("token");
  if (urlToken) history.replaceState(null, "", pageUrl);
  for (const image of document.querySelectorAll("img[data-src]")) image.src = withToken(image.dataset.src);
  for (const link of document.querySelectorAll("a[href^='/files/']")) {
    link.href = link.pathname + withToken(link.href).search; // Still a path, so a click gets the newest token.
  }

  const scrollTop = Number(sessionStorage.getItem("scroll to"));
  sessionStorage.removeItem("scroll to");
  if (scrollTop) addEventListener("load", () => scrollTo(0, scrollTop));
  addEventListener("pagehide", () => sessionStorage.setItem(getScrollKey(), scrollY));
}

function getScrollKey() {
  return `scroll ${location.pathname}${location.search}`;
}

// Links to pages get the token only when clicked, so a copied link does not contain it.
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='/']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  location.assign(withToken(link.href));
});
