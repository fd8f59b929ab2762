//! The network interfaces on which this process is reached from other hosts.

use crate::{Error, Result, variables};
use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub name: String,
    pub address: IpAddr,
}

impl Interface {
    /// The best comes first, and others follow only if NCCL_SOCKET_IFNAME names several. `proven` is an address of
    /// this host from which others have been reached.
    pub fn chosen(proven: Option<IpAddr>) -> Result<Vec<Interface>> {
        let mut all = list().map_err(Error::system("list the network interfaces"))?;
        all.retain(|it| is_of_wanted_family(it.address));
        choose(&all, variables::get("NCCL_SOCKET_IFNAME").unwrap_or_default().trim(), proven)
    }
}

/// As in NCCL, any other value of NCCL_SOCKET_FAMILY allows both.
fn is_of_wanted_family(address: IpAddr) -> bool {
    let other = if address.is_ipv4() { "AF_INET6" } else { "AF_INET" };
    variables::get("NCCL_SOCKET_FAMILY").is_none_or(|it| it.trim() != other)
}

/// Every rank picks the same of a host's addresses. It is of the wanted family, if the host has one.
pub(crate) fn resolve(place: impl ToSocketAddrs) -> std::io::Result<Option<SocketAddr>> {
    Ok(place.to_socket_addrs()?.min_by_key(|&it| (!is_of_wanted_family(it.ip()), it)))
}

/// The address from which this host reaches `peer`.
pub(crate) fn source_towards(peer: SocketAddr) -> std::io::Result<IpAddr> {
    // Connecting a datagram socket sends nothing, and only picks the route.
    let socket = UdpSocket::bind((unspecified_like(peer.ip()), 0))?;
    socket.connect(peer).and(socket.local_addr()).map(|it| it.ip())
}

pub(crate) fn unspecified_like(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// `wish` is as NCCL reads it: prefixes between commas, after `^` to rule them out, and after `=` to
/// make them whole names.
fn choose(all: &[Interface], wish: &str, proven: Option<IpAddr>) -> Result<Vec<Interface>> {
    let (excludes, list) = wish.strip_prefix('^').map_or((wish.is_empty(), wish), |it| (true, it));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |it| (true, it));
    let words: Vec<_> = list.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
    let place = |it: &Interface| {
        words
            .iter()
            .position(|word| if exact { it.name == *word } else { it.name.starts_with(word) })
    };
    // A link-local address is usually that of the link to a management controller.
    let reach = |it: &Interface| {
        (it.address.is_loopback(), matches!(it.address, IpAddr::V4(it) if it.is_link_local()))
    };
    let mut fitting: Vec<_> = all.iter().filter(|it| place(it).is_some() != excludes).collect();
    fitting.sort_by_key(|it| {
        let is_bridge = ["docker", "virbr"].iter().any(|stem| it.name.starts_with(stem));
        let kind = (!it.name.starts_with("ib"), Some(it.address) != proven, is_bridge);
        (place(it), reach(it), kind, it.address.is_ipv6())
    });
    let Some(&best) = fitting.first() else {
        let mut names: Vec<_> = all.iter().map(|it| it.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        let family = variables::get("NCCL_SOCKET_FAMILY").map(|it| format!(" in {it}"));
        return Err(Error::usage(format!(
            "no network interface fits NCCL_SOCKET_IFNAME=`{wish}`; those that are up{} are: {names}",
            family.unwrap_or_default()
        )));
    };
    let mut chosen = vec![best.clone()];
    for it in fitting.into_iter().filter(|_| !excludes) {
        let is_alike = (reach(it), it.address.is_ipv4()) == (reach(best), best.address.is_ipv4());
        if is_alike && chosen.iter().all(|known| known.name != it.name) {
            chosen.push(it.clone());
        }
    }
    Ok(chosen)
}

/// Each address of each interface that is up. IPv6's link-local ones mean nothing to another host.
fn list() -> std::io::Result<Vec<Interface>> {
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is read before it is freed, and each address as the type of its family.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Err(std::io::Error::last_os_error());
        }
        for entry in std::iter::successors(first.as_ref(), |it| it.ifa_next.as_ref()) {
            let address = match entry.ifa_addr.as_ref().map(|it| it.sa_family.into()) {
                _ if entry.ifa_flags & libc::IFF_RUNNING as u32 == 0 => continue,
                Some(libc::AF_INET) => {
                    let address = (*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr;
                    Ipv4Addr::from(address.s_addr.to_ne_bytes()).into()
                }
                Some(libc::AF_INET6) => {
                    Ipv6Addr::from((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr)
                        .into()
                }
                _ => continue,
            };
            if !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local()) {
                let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
                found.push(Interface { name, address });
            }
        }
        libc::freeifaddrs(first);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(wish: &str, proven: &str) -> Result<String> {
        let all = [
            ("lo", "127.0.0.1"),
            ("usb0", "169.254.0.1"),
            ("docker0", "192.0.2.1"),
            ("eth10", "2001:db8::2"),
            ("eth10", "192.0.2.2"),
            ("eth1", "192.0.2.3"),
            ("ib0", "192.0.2.4"),
        ]
        .map(|(name, address)| Interface { name: name.into(), address: address.parse().unwrap() });
        let chosen = choose(&all, wish, proven.parse().ok())?;
        Ok(chosen.iter().map(|it| it.address.to_string()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_wish_picks_the_interfaces() {
        for (wish, addresses) in [
            ("", "192.0.2.4"),
            ("lo", "127.0.0.1"),
            ("eth1", "192.0.2.2 192.0.2.3"),
            ("=eth1", "192.0.2.3"),
            ("wlan, docker, usb, lo, ib", "192.0.2.1 192.0.2.4"),
            ("^ib", "192.0.2.2"),
            ("^=ib0,eth10", "192.0.2.3"),
            ("^ib,eth", "192.0.2.1"),
            ("^ib,eth,docker", "169.254.0.1"),
        ] {
            assert_eq!(chosen(wish, "").unwrap(), addresses, "{wish}");
        }
        let error = chosen("=eth", "").unwrap_err().to_string();
        assert!(error.ends_with("are: docker0, eth1, eth10, ib0, lo, usb0"), "{error}");
    }

    #[test]
    fn an_address_that_has_reached_other_hosts_comes_next_after_infiniband() {
        for (wish, proven, addresses) in [
            ("", "192.0.2.3", "192.0.2.4"),
            ("^ib", "192.0.2.3", "192.0.2.3"),
            ("^ib", "2001:db8::2", "2001:db8::2"),
            ("^ib", "127.0.0.1", "192.0.2.2"),
        ] {
            assert_eq!(chosen(wish, proven).unwrap(), addresses, "{wish} {proven}");
        }
    }
}
